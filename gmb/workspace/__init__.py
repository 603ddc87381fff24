"""The dashboard's catalogs and stores, and the services that pages call."""
