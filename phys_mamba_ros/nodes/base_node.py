"""Base class of the nodes: parameters from a table, topic names and QoS overrides."""

import logging
from collections.abc import Callable
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.parameter import Parameter
from rclpy.qos import QoSPolicyKind
from rclpy.qos_overriding_options import QoSOverridingOptions

from ..utils.errors import PhysMambaError
from ..utils.throttling import WarningThrottle
from .lifecycle import ManagedNode
from .parameters import ALL_PARAMETERS, DESCRIPTIONS, ParameterSpec, find_misspellings, get_base_name, parse_parameter

log = logging.getLogger(__name__)

SpinFunction = Callable[[float | None], None]  # Runs one executor callback. Its argument is a timeout in seconds.


class BaseNode(ManagedNode):
    """A node that declares and validates the parameters in `specs`.

    Attributes:
        settings: The current value of each parameter.
        is_finished: Set it to stop the main loop.
    """

    def __init__(self, name: str, specs: dict[str, ParameterSpec]) -> None:
        super().__init__(name)
        self.is_finished = False
        self.warn_throttled = WarningThrottle()
        self.settings: dict[str, Any] = {}
        self._specs: dict[str, ParameterSpec] = {}
        self.declare_settings(specs)
        self.add_on_set_parameters_callback(self._on_set_parameters)

    def _check_override_spelling(self, specs: dict[str, ParameterSpec]) -> None:
        # One parameter file may serve all the nodes, so another node's parameter is not unknown.
        unknown_names = self._parameter_overrides.keys() - ALL_PARAMETERS.keys()
        for message, is_typo in find_misspellings(unknown_names, specs):
            if is_typo:
                raise PhysMambaError(message)
            log.warning("%s", message)

    def declare_settings(self, specs: dict[str, ParameterSpec]) -> None:
        """Declare parameters, and put each one's value in `settings`: its saved value, its override or its default."""
        self._check_override_spelling(specs)
        values = {name: parameter.value for name, parameter in self._parameter_overrides.items()}
        values |= self.saved_state.values["parameters"]
        for name, spec in specs.items():
            value = values.get(name, "" if spec.is_optional else spec.default)
            self._specs[name] = spec
            self.settings[name] = parse_parameter(name, value, spec)
            self.declare_parameter(name, self.settings[name], _build_descriptor(name, spec), ignore_override=True)

    def _on_set_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        requested = dict(self.settings)
        try:
            for parameter in parameters:
                if spec := self._specs.get(parameter.name):
                    requested[parameter.name] = parse_parameter(parameter.name, parameter.value, spec)
            changes = {name: value for name, value in requested.items() if value != self.settings[name]}
            if changes and self.is_configured:
                self.apply_settings(requested)
        except PhysMambaError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.settings = requested
        if changes:
            self.saved_state.save_parameters(changes)
        return SetParametersResult(successful=True)

    def set_derived_setting(self, name: str, value: Any) -> None:
        """Set a parameter to a value that the node has derived. It is not an operator's change, so it is not saved."""
        self.settings[name] = value
        self.set_parameters([Parameter(name, value=value)])

    def apply_settings(self, settings: dict[str, Any]) -> None:
        """Apply changed settings to a configured node, or raise `PhysMambaError` to reject them."""

    def run_iteration(self, spin_once: SpinFunction) -> None:
        """Run one iteration of an active node's main loop."""
        spin_once(None)

    def get_qos_overrides(self, topic: str, entity: str) -> QoSOverridingOptions:
        """Get the QoS policies that the user has overridden for a "publisher" or "subscription" `entity`.

        Declaring the other policies would fix them at their initial values.
        """
        prefix = f"qos_overrides.{topic}.{entity}."
        policies = [policy for policy in QoSPolicyKind if prefix + policy.name.lower() in self._parameter_overrides]
        return QoSOverridingOptions(policies)

    def resolve_topics(self, parameter: str) -> list[str]:
        """Get the fully qualified names of the comma-separated topics in `parameter`."""
        names = [name.strip() for name in self.settings[parameter].split(",")]
        try:
            return [self.resolve_topic_name(name) for name in names]
        except Exception as error:  # rcl's error types differ between distributions.
            raise PhysMambaError(f"{parameter} {self.settings[parameter]!r} is not a valid topic name") from error


def _build_descriptor(name: str, spec: ParameterSpec) -> ParameterDescriptor:
    # Dynamic typing accepts `strength: 1` as well as `strength: 1.0`.
    description = DESCRIPTIONS[get_base_name(name)]
    descriptor = ParameterDescriptor(description=description, read_only=not spec.is_dynamic, dynamic_typing=True)
    if spec.limits:
        minimum, maximum = spec.limits
        if isinstance(spec.default, float):
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(minimum), to_value=float(maximum))]
        else:
            descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum)]
    return descriptor
