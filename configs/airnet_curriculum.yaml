# airnet grows from 8 to 64 aircraft, as the share of them that is connected passes each mark.
extends: quickstart.yaml
name: airnet-curriculum
model: {encoder: attention}
curriculum:
  metric: info/connected
  min_episodes: 10
  stages:
    - {args: {aircraft: 8, stations: 1}, until: 0.92}
    - {args: {aircraft: 16, stations: 2}, until: 0.85}
    - {args: {aircraft: 32, stations: 4}, until: 0.85}
    - {args: {aircraft: 64, stations: 8}}
evaluation: {args: {aircraft: 64, stations: 8}}
stop: {iterations: null, time: 4m}
