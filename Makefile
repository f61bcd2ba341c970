SHELL := bash
# Tests and the demo keep DDS discovery on this machine.
RUN := . .venv/bin/activate && export ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST && \
  if [ "$$ROS_DISTRO" = humble ]; then export ROS_LOCALHOST_ONLY=1; fi &&

# uv does not compile bytecode, so without the cache each of the tests' many processes would compile PyTorch again.
TEST := $(RUN) unset PYTHONDONTWRITEBYTECODE &&

.PHONY: command setup demo test test-quick lock

SET_UP := setup.py .python-version environment/uv.lock tools/setup.sh tools/ros_environment.py tools/ros2_launch_verb.py

command: .venv/has-command
setup: .venv/has-everything

.venv/has-%: $(SET_UP)
	@bash tools/setup.sh $*

demo: .venv/has-nodes
	@$(RUN) python tools/demo.py $${SOURCE:+"$$SOURCE"}

test: setup
	$(TEST) ruff check . && ruff format --check . && mypy
	$(TEST) pytest

# These tests start no ROS graph or browser, and train nothing.
QUICK_TESTS := test/test_layout.py test/datasets/test_splits.py test/io/test_jpeg.py test/io/test_range_messages.py \
  test/nodes/test_dds_profile.py test/offline/test_bag_sonar.py test/restoration/test_mask.py \
  test/evaluation/test_video_evaluation.py

test-quick: setup
	$(TEST) pytest -k 'not browser' $(QUICK_TESTS)

# Locks the latest release of each library that setup.py allows.
lock:
	PATH="$$PATH:$$PWD/.uv/bin" uv lock --project environment --upgrade
