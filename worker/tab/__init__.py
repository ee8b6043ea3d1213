"""The proxy worker of a browser's tab: a worker like any other, whose one GPU is at the far end of a WebSocket.

The coordinator starts one process of this for each tab, and ends it when the tab goes.
"""
