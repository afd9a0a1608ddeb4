"""The parts of the front end that cuts bytes into chunks, and reads each as a parent's subword."""
