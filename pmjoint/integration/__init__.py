"""Choose the rules that integrate the effects out, and draw the effects."""
