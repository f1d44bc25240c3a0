from .device_array import ADAPTER as ADAPTER
