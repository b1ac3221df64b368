"""Rules in both directions: ads' targeting tested against users, and a request's filter tested against ads."""
