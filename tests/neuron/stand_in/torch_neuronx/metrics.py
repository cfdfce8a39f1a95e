"""The counters, which are off until someone asks for them."""

from torch_neuronx import runtime


def set_enabled(enabled):
    runtime.is_counting = enabled


def get_counter_value(name):
    return runtime.counters.get(name)
