<?xml version="1.0"?>
<?xml-model href="http://download.ros.org/schema/package_format3.xsd" schematypens="http://www.w3.org/2001/XMLSchema"?>
<package format="3">
  <name>phys_mamba_ros</name>
  <version>0.7.0</version>
  <description>Real-time underwater image restoration for ROS 2, with Phys-Mamba</description>
  <maintainer email="maintainers@example.org">The phys_mamba_ros maintainers</maintainer>
  <license>Apache-2.0</license>
  <!-- For weights/yolov8n_uodd.pt alone. -->
  <license>AGPL-3.0-only</license>

  <!-- The Python libraries come from pip (see setup.py): the distributions' builds are too old. -->
  <exec_depend>ament_index_python</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>lifecycle_msgs</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>vision_msgs</exec_depend>

  <test_depend>python3-pytest</test_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
