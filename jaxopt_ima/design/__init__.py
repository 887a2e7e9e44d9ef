"""From the fronts to one design: choosing it, checking it, its windows, its report and its export."""
