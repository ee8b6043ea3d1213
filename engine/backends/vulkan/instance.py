"""The process's connection to the Vulkan loader."""

import threading
from functools import cache
from typing import Any

from ...errors import BackendError
from .api import ffi, version, vk

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK

_findings: list[str] = []
_creating = threading.Lock()


class ValidationError(BackendError):
    """A misuse of Vulkan, and so a bug here."""


def instance(validate: bool) -> Any:
    with _creating:
        return _create(validate)


def raise_findings() -> None:
    """Of the validation layer, since the last call."""
    if _findings:
        first, _findings[:] = " ".join(_findings[0].split()), []
        raise ValidationError(f"Vulkan's validation layer found a fault, so please report it: {first}")


@cache
def _create(validate: bool) -> Any:
    offered = {extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)}
    extensions = [_PORTABILITY] * (_PORTABILITY in offered) + ["VK_EXT_debug_utils"] * validate
    if validate and _VALIDATION_LAYER not in {layer.layerName for layer in vk.vkEnumerateInstanceLayerProperties()}:
        raise BackendError("validation was asked for, but its layer is missing: install vulkan-validationlayers")
    application = vk.VkApplicationInfo(pApplicationName="Layerline", apiVersion=version(1, 3))
    settings = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * (_PORTABILITY in offered),
        pApplicationInfo=application,
        ppEnabledLayerNames=[_VALIDATION_LAYER] * validate,
        ppEnabledExtensionNames=extensions,
    )
    try:
        handle = vk.vkCreateInstance(settings, None)
    except vk.VkErrorIncompatibleDriver:
        raise BackendError("no Vulkan driver found: for a GPU, install its Vulkan driver") from None
    if validate:
        listener = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=_note_finding,
        )
        vk.vkGetInstanceProcAddr(handle, "vkCreateDebugUtilsMessengerEXT")(handle, listener, None)
    return handle


def _note_finding(_severity: int, _kind: int, finding: Any, _context: Any) -> int:
    _findings.append(ffi.string(finding.pMessage).decode(errors="replace"))
    return 0
