"""The pipeline that joins front ends, passes and engines: variants, segments, placement and the report."""
