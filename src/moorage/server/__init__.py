"""`moorage serve`: one `Fleet`, kept in a store and served over HTTP.

app        one request's way: who is it, run the route, wait for the commit, reply
routes/    one function for each verb
term       a leader's memory, and the commits that make it true
keeper     leading, standing by, and recovering from a failed store
"""
