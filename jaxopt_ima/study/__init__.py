"""The paper's comparison of algorithms, for any system."""
