"""The tiled walk, for many query rows."""
