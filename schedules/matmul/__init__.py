"""Matrix products for every format: two schedules of one tensor expression, and what feeds them."""
