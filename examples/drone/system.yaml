# yaml-language-server: $schema=../../docs/system.schema.json
# An invented cargo drone with two computers. Every budget, period and major frame is left to be derived.
name: Cargo drone
units: {time: ms, memory: KiB}
tasks: tasks.csv
columns: {wcet: C}
partitions: [{name: control_a}, {name: control_b}, {name: navigation}, {name: mission}]
nodes:
  - {name: left, tick: 0.1, switch: 0.05, memory: 2048, cap: 0.9}
  - {name: right, tick: 0.1, switch: 0.05, memory: 2048, cap: 0.9}
replicas: [[attitude_a, attitude_b]]
together: [[state_estimator, gnss_receiver]]
separate: [[geofence, route_planner]]
messages:
  - {from: gyro_filter, to: attitude_a, delay: 0.4}
  - {from: gyro_filter, to: attitude_b, delay: 0.4}
  - {from: attitude_a, to: motor_mixer, delay: 0.4}
  - {from: air_data, to: state_estimator, delay: 0.5}
  - {from: state_estimator, to: route_planner, delay: 1.5}
  - {from: state_estimator, to: geofence, delay: 0.5}
chains:
  - {name: gyro_to_motors, tasks: [gyro_filter, attitude_a, motor_mixer], deadline: 40}
