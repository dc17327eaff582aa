"""A child process's entry point, in a module that is quick to import."""


def echo(pipe, greeting):
    pipe.send(greeting)
    while True:
        pipe.send(pipe.recv())
