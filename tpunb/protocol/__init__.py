"""The typed, versioned messages between a client and a slice's driver."""

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
