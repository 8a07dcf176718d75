"""`distcap export`, `import` and `push`: to and from other tools' formats, and to the Hub."""
