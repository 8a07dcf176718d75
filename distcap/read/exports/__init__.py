"""An output in other tools' formats, and on the Hub."""
