"""The app's server and entry, and the maps, charts and pickers that pages share."""
