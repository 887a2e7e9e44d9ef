# yaml-language-server: $schema=../../docs/system.schema.json
# An invented cargo drone with two computers.
name: Cargo drone
units: {time: ms, memory: KiB}
tasks: tasks.csv
columns: {wcet: C}
partitions:
  - {name: control_a, frame: 3, period: 10, memory: 512}
  - {name: control_b, frame: 3, period: 10, memory: 512}
  - {name: navigation, frame: 6, period: 20, memory: 2048}
  - {name: mission, frame: 7, period: 40, memory: 2048, cap: 0.8}
nodes:
  - {name: left, frame: 40, memory: 6144, cap: 0.9}
  - {name: right, frame: 40, memory: 6144, cap: 0.9}
replicas: [[attitude_a, attitude_b]]
together: [[state_estimator, gnss_receiver]]
separate: [[geofence, route_planner]]
delays:
  - {from: navigation, to: control_a, delay: 0.5}
  - {from: navigation, to: control_b, delay: 0.4}
  - {from: mission, to: navigation, delay: 1.5}
