"""`moorage gateway`: a streaming reverse proxy over a `Router`.

    client bytes -> requests -> connection -> exchange -> pool -> worker
    client bytes <------------- connection <- exchange <- replies <- worker bytes

It is written on callbacks, with no task and no timer for a request, since those would cost more than
all the rest. One tick, four times a second, times everything.
"""
