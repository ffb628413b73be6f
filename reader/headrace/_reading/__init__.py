"""From windows to arrays: locate blocks, fetch, decode and assemble."""
