<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS with a shared-memory segment that holds several 4K frames; the default, 0.5 MB, holds less than one.
     It counts on the publisher. This package's nodes fit it to the machine and use it by themselves. For a camera
     driver, name this file in FASTRTPS_DEFAULT_PROFILES_FILE or, from Kilted on, FASTDDS_DEFAULT_PROFILES_FILE.
     See docs/cameras.md. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shm</transport_id>
      <type>SHM</type>
      <segment_size>134217728</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_frames" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shm</transport_id>
        <transport_id>udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
