"""How bytes hold records and arrays, whatever those mean."""
