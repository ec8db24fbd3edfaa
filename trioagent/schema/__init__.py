"""The data that trioagent passes around and stores. Structs only: no Trio, no IO."""
