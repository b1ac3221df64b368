"""The process that holds the device: its generations, its batches, and the calls that front ends make of it."""
