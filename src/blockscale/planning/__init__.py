"""From a request and a source to a plan, which is complete before anything is written."""
