short_term_messages: 4
long_term_messages: 3
placement: none
