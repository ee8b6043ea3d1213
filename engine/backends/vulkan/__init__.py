"""The Vulkan backend. On macOS it runs over MoltenVK."""
