"""Actions, which pass each change of a diagnosis to something outside ccld, such as a webhook."""
