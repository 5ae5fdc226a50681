"""Black-box tests that release 0.1.0's public interface still works.

The facts in tests/samples/release-0.1.0 were recorded from that release. A later one may add to the
interface, so each test asks only that none of them is missing. Never edit the facts to make a test pass.
"""
