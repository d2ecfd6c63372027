"""The picker, the monitor and the slice card. `views` holds what runs in the browser."""
