"""The managed-node state machine that all the nodes share."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import ChangeState
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.qos import QoSProfile

from ..utils.errors import format_error
from .saved_state import SavedState

log = logging.getLogger(__name__)


class ManagedNode(LifecycleNode):
    """A lifecycle node that has no topic, timer, socket or open file unless it is active.

    A subclass implements `load_resources`, `release_resources` and `start_processing`. If one of them raises, the
    error is logged and the transition fails.

    Attributes:
        exit_stack: Everything to close on deactivation.
        saved_state: What a respawned node resumes from.
        start_time: When the node reached its initial state, by `time.monotonic`.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.exit_stack = ExitStack()
        self.saved_state = SavedState(name)
        self.start_time = time.monotonic()
        self._state_id = State.PRIMARY_STATE_UNCONFIGURED
        self._steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        service = next(service for service in self.services if service.srv_type is ChangeState)
        self._default_change_state_callback = service.callback
        service.callback = self._on_change_state

    @property
    def is_active(self) -> bool:
        return self._state_id == State.PRIMARY_STATE_ACTIVE

    @property
    def is_configured(self) -> bool:
        return self._state_id in (State.PRIMARY_STATE_INACTIVE, State.PRIMARY_STATE_ACTIVE)

    def load_resources(self) -> None:
        """Load what is slow to load, such as the model. The `configure` transition calls this."""

    def release_resources(self) -> None:
        """Undo `load_resources`. The `cleanup` and `shutdown` transitions call this."""

    def start_processing(self) -> None:
        """Create topics, timers and outputs, and put them on `exit_stack`. The `activate` transition calls this."""

    def set_initial_state(self, autostart: bool) -> bool:
        """Enter the state that was last requested or, if none was and `autostart` is set, the active state.

        Returns:
            Whether the transitions succeeded.
        """
        default_state_id = State.PRIMARY_STATE_ACTIVE if autostart else State.PRIMARY_STATE_UNCONFIGURED
        state_id = self.saved_state.values.get("lifecycle_state", default_state_id)
        triggers = {
            State.PRIMARY_STATE_UNCONFIGURED: [],
            State.PRIMARY_STATE_INACTIVE: [self.trigger_configure],
            State.PRIMARY_STATE_ACTIVE: [self.trigger_configure, self.trigger_activate],
            State.PRIMARY_STATE_FINALIZED: [self.trigger_shutdown],
        }
        if state_id != State.PRIMARY_STATE_ACTIVE:
            log.info("not active; waiting for lifecycle transitions on %s/change_state", self.get_name())
        is_successful = all(trigger() == TransitionCallbackReturn.SUCCESS for trigger in triggers[state_id])
        self.start_time = time.monotonic()
        return is_successful

    def _on_change_state(self, request: ChangeState.Request, response: ChangeState.Response) -> ChangeState.Response:
        try:
            response = self._default_change_state_callback(request, response)
        except RuntimeError as error:  # Before Kilted, rclpy raises for a transition that the current state lacks.
            log.error("lifecycle transition %d is not available: %s", request.transition.id, format_error(error))
            response.success = False
        self.saved_state.save_value("lifecycle_state", self._state_id)
        return response

    def _run_transition(self, action: Callable[[], None], goal_state_id: int) -> TransitionCallbackReturn:
        try:
            action()
        except Exception as error:  # rclpy would discard it.
            log.error("%s", format_error(error))
            self._stop_processing()
            return TransitionCallbackReturn.FAILURE
        self._state_id = goal_state_id
        return TransitionCallbackReturn.SUCCESS

    def _stop_processing(self) -> None:
        try:
            self.exit_stack.close()
        except Exception as error:  # The stack has closed its other entries, so the node is inactive regardless.
            log.error("%s", format_error(error))

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self.load_resources, State.PRIMARY_STATE_INACTIVE)

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self.start_processing, State.PRIMARY_STATE_ACTIVE)

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self._stop_processing, State.PRIMARY_STATE_INACTIVE)

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._run_transition(self.release_resources, State.PRIMARY_STATE_UNCONFIGURED)

    def on_shutdown(self, state: LifecycleState) -> TransitionCallbackReturn:
        self._stop_processing()
        if self.is_configured:
            self.release_resources()
        self._state_id = State.PRIMARY_STATE_FINALIZED
        return TransitionCallbackReturn.SUCCESS

    def destroy_node(self) -> None:
        self.exit_stack.close()
        super().destroy_node()
        self._state_machine.destroy_when_not_in_use()  # rclpy leaves it, and with it the DDS participant.

    def create_managed_publisher(self, message_class: type, topic: str, qos: QoSProfile | int, **options: Any) -> Any:
        """Create a publisher that is destroyed on deactivation."""
        publisher = self.create_publisher(message_class, topic, qos, **options)
        self.exit_stack.callback(self.destroy_publisher, publisher)
        return publisher

    def create_steady_timer(self, period_s: float, callback: Callable[[], None]) -> None:
        """Call `callback` periodically until deactivation. The steady clock runs even if simulated time is paused."""
        timer = self.create_timer(period_s, callback, clock=self._steady_clock)
        self.exit_stack.callback(self.destroy_timer, timer)
