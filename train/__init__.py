"""Training. The commands are the whole public interface."""
