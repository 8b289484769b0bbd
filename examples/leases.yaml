cat: May the tenant keep a cat?
sublet: May the tenant sublet?
heating:
  type: choice
  instructions: Who pays if the heating breaks?
  criteria: [the landlord, the tenant]
