"""The bucket or shared folder in which sessions are saved."""
