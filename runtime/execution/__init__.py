"""From a Plan to buffers, streams, graphs and a prepared pipeline."""
