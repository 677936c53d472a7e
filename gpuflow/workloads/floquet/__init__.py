"""`workflow: floquet`"""
