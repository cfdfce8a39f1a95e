"""`hwbench health`: find a slow or wrong device, link or host.

Workers import `checks`, so this file imports nothing.
"""
