"""From formats and targets to a linked library: plan, compile, render, link, cache."""
