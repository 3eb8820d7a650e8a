"""The batch on the device, the scheduler, and the two loops. Private."""
