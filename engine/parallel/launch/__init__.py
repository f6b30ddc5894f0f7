"""What a launcher tells a rank, and how the ranks find each other."""
