"""Tables, figures and the page, drawn from plain data. Nothing here knows a model or a result."""
