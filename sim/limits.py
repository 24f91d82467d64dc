"""The largest inputs that ctaflow takes. Past one, it refuses before it allocates anything."""

MAX_TOKENS = 2**24
MAX_REQUESTS = 2**16
MAX_TRAFFIC_REQUESTS = 2**20
MAX_BATCH_TOKENS = 2**20
MAX_WIDTH = 2**20
MAX_LAYERS = 256
MAX_BLOCKS = 256
MAX_DEVICES = 256
MAX_REPEATS = 1_000_000
MAX_OPERATIONS = 50_000
"""The most operations in one plan."""
MAX_CTAS = 4_000_000
"""The most CTAs in one run on GPUs, or in one trace."""
MAX_LAUNCHES = 200_000
"""The most launches in one run on GPUs, or in one trace."""
SIMULATION_FACTOR = 5
"""With no trace, a simulation may have this multiple of both limits above. It then takes a few minutes."""
MAX_SWEEP_POINTS = 1_000_000
MAX_FILE_BYTES = 64 * 2**20
"""The size of the largest log or case table. Weights and traces may be larger."""
MAX_TRAFFIC_BYTES = 512 * 2**20
MAX_TOML_BYTES = 2**20
"""The size of the largest profile or study. It is lower because TOML is slower to parse."""
MAX_CONFIG_BYTES = 4 * 2**20
MAX_LINES = 2**20
"""The most lines in any of the files above, which is as many as a spreadsheet has rows."""
MAX_TABLE_COLUMNS = 1_000
MAX_TABLE_CELLS = 20_000_000
MAX_JOBS = 1024
