# A five-shot task for lm-evaluation-harness. Run it from the repository's root.
task: tickets
dataset_path: csv
dataset_kwargs:
  data_files: {train: examples/tickets-train.csv, test: examples/tickets-test.csv}
training_split: train
test_split: test
num_fewshot: 5
output_type: multiple_choice
doc_to_text: "Ticket: {{text}}\nTeam:"
doc_to_choice: [billing, shipping, tech]
doc_to_target: team
metric_list:
  - metric: acc
