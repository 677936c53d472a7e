"""`workflow: eig`"""
