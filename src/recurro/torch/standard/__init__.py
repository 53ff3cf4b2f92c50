"""What LSTM, GRU and RNN need in order to pass for torch's own."""
