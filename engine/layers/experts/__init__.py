"""A mixture of experts: a router, the experts that it chooses among, and any expert that all tokens share."""
