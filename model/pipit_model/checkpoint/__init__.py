"""From a folder or a hub id to a frozen spec and its tensors. Only reading tensors needs torch."""
