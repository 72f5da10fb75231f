"""Holds each fast kernel against its plain formula, on the run's device, before it serves."""
