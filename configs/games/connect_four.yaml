preset: selfplay
env: {source: pettingzoo.classic.connect_four_v3}
stop: {time: 30m}
