"""Published data sets as samples, and finding their videos. Conversion and scoring both start here."""
